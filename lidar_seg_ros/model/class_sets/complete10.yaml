# The classes of Complete & Label, with DGLSS's mapping. The A2D2 mapping is this project's.
car:
  predicted: [car]
  truth: {semantickitti: [10, 252], nuscenes: [17], a2d2: [Car 1, Car 2, Car 3, Car 4]}
bicycle:
  predicted: [bicycle]
  truth: {semantickitti: [11], nuscenes: [14], a2d2: [Bicycle 1, Bicycle 2, Bicycle 3, Bicycle 4]}
motorcycle:
  predicted: [motorcycle]
  truth: {semantickitti: [15], nuscenes: [21], a2d2: [Small vehicles 1, Small vehicles 2, Small vehicles 3]}
truck:
  predicted: [truck]
  truth: {semantickitti: [18, 258], nuscenes: [23], a2d2: [Truck 1, Truck 2, Truck 3]}
other-vehicle:
  predicted: [other-vehicle]
  truth:
    semantickitti: [20, 13, 16, 256, 257, 259]
    nuscenes: [15, 16, 18, 22]
    a2d2: [Utility vehicle 1, Utility vehicle 2, Tractor]
pedestrian:
  predicted: [person]
  truth: {semantickitti: [30, 254], nuscenes: [2, 3, 4, 6], a2d2: [Pedestrian 1, Pedestrian 2, Pedestrian 3]}
drivable:
  predicted: [road, parking]
  truth:
    semantickitti: [40, 44, 60]
    nuscenes: [24]
    a2d2: [RD normal street, RD restricted area, Zebra crossing, Solid line, Dashed line, Painted driv. instr.,
           Slow drive area, Drivable cobblestone, Parking area]
sidewalk:
  predicted: [sidewalk]
  truth: {semantickitti: [48], nuscenes: [26], a2d2: [Sidewalk, Curbstone]}
terrain:  # A2D2 includes terrain in Nature object
  predicted: [terrain]
  truth: {semantickitti: [72], nuscenes: [27]}
vegetation:
  predicted: [vegetation, trunk]
  truth: {semantickitti: [70, 71], nuscenes: [30], a2d2: [Nature object]}
