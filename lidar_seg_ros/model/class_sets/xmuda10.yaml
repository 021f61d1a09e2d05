# xMUDA's classes for A2D2 and SemanticKITTI. The nuScenes mapping is this project's.
car:
  predicted: [car]
  truth: {semantickitti: [10, 252], nuscenes: [17], a2d2: [Car 1, Car 2, Car 3, Car 4, Ego car]}
truck:
  predicted: [truck]
  truth: {semantickitti: [18, 258], nuscenes: [23], a2d2: [Truck 1, Truck 2, Truck 3]}
bike:
  predicted: [bicycle, motorcycle, bicyclist, motorcyclist]
  truth:
    semantickitti: [11, 15, 31, 32, 253, 255]
    nuscenes: [14, 21]
    a2d2: [Bicycle 1, Bicycle 2, Bicycle 3, Bicycle 4, Small vehicles 1, Small vehicles 2, Small vehicles 3]
person:
  predicted: [person]
  truth: {semantickitti: [30, 254], nuscenes: [2, 3, 4, 6], a2d2: [Pedestrian 1, Pedestrian 2, Pedestrian 3]}
road:  # includes parking in nuScenes
  predicted: [road]
  truth:
    semantickitti: [40, 60]
    nuscenes: [24]
    a2d2: [RD normal street, RD restricted area, Zebra crossing, Solid line, Dashed line, Painted driv. instr.,
           Slow drive area, Drivable cobblestone]
parking:
  predicted: [parking]
  truth: {semantickitti: [44], a2d2: [Parking area]}
sidewalk:
  predicted: [sidewalk]
  truth: {semantickitti: [48], nuscenes: [26], a2d2: [Sidewalk, Curbstone]}
building:  # includes poles, fences and signs in nuScenes
  predicted: [building]
  truth: {semantickitti: [50], nuscenes: [28], a2d2: [Buildings]}
nature:
  predicted: [vegetation, trunk, terrain]
  truth: {semantickitti: [70, 71, 72], nuscenes: [27, 30], a2d2: [Nature object]}
other-objects:
  predicted: [fence, pole, traffic-sign, other-object]
  truth:
    semantickitti: [99, 51, 80, 81]
    nuscenes: [9, 12]
    a2d2: [Poles, Traffic signal 1, Traffic signal 2, Traffic signal 3, Traffic sign 1, Traffic sign 2, Traffic sign 3,
           Irrelevant signs, Signal corpus, Electronic traffic, Traffic guide obj., Sidebars, Speed bumper,
           Road blocks, Obstacles / trash, Grid structure, Animals]
