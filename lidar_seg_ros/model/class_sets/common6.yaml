# The classes that all three data sets distinguish, each frequent enough to be scored on a small sample.
vehicle:
  predicted: [car, truck, other-vehicle]
  truth:
    semantickitti: [10, 13, 16, 18, 20, 252, 256, 257, 258, 259]
    nuscenes: [15, 16, 17, 18, 22, 23]
    a2d2: [Car 1, Car 2, Car 3, Car 4, Truck 1, Truck 2, Truck 3, Utility vehicle 1, Utility vehicle 2, Tractor]
person:
  predicted: [person]
  truth: {semantickitti: [30, 254], nuscenes: [2, 3, 4, 6], a2d2: [Pedestrian 1, Pedestrian 2, Pedestrian 3]}
road:
  predicted: [road, parking]
  truth:
    semantickitti: [40, 44, 60]
    nuscenes: [24]
    a2d2: [RD normal street, RD restricted area, Zebra crossing, Solid line, Dashed line, Painted driv. instr.,
           Slow drive area, Drivable cobblestone, Parking area]
sidewalk:
  predicted: [sidewalk]
  truth: {semantickitti: [48], nuscenes: [26], a2d2: [Sidewalk, Curbstone]}
manmade:  # includes street furniture in nuScenes; the other data sets' furniture is not scored
  predicted: [building, fence, pole, traffic-sign, other-object]
  truth:
    semantickitti: [50, 51, 80, 81]
    nuscenes: [28]
    a2d2: [Buildings, Grid structure, Poles, Traffic sign 1, Traffic sign 2, Traffic sign 3, Irrelevant signs]
nature:
  predicted: [vegetation, trunk, terrain]
  truth: {semantickitti: [70, 71, 72], nuscenes: [27, 30], a2d2: [Nature object]}
