# A class set that groups raw class ids by their role in augmentation, independently of the classes of the model.
pavement:
  truth:
    semantickitti: [40, 44, 48, 49, 60]
    nuscenes: [24, 25, 26]
    a2d2: [RD normal street, RD restricted area, Zebra crossing, Solid line, Dashed line, Painted driv. instr.,
           Slow drive area, Drivable cobblestone, Parking area, Sidewalk, Curbstone]
terrain:
  truth: {semantickitti: [72], nuscenes: [27]}
people:
  truth: {semantickitti: [30, 254], nuscenes: [2, 3, 4, 6], a2d2: [Pedestrian 1, Pedestrian 2, Pedestrian 3]}
cycles:
  truth:
    semantickitti: [11, 15, 31, 32, 253, 255]
    nuscenes: [14, 21]
    a2d2: [Bicycle 1, Bicycle 2, Bicycle 3, Bicycle 4, Small vehicles 1, Small vehicles 2, Small vehicles 3]
posts:
  truth: {semantickitti: [71, 80, 81], a2d2: [Poles]}
furniture:
  truth: {semantickitti: [99], nuscenes: [10, 11, 12]}
cars:
  truth: {semantickitti: [10, 252], nuscenes: [17, 20, 31], a2d2: [Car 1, Car 2, Car 3, Car 4]}
trucks:
  truth: {semantickitti: [18, 258], nuscenes: [23], a2d2: [Truck 1, Truck 2, Truck 3]}
other vehicles:
  truth:
    semantickitti: [13, 16, 20, 256, 257, 259]
    nuscenes: [15, 16, 18, 22]
    a2d2: [Utility vehicle 1, Utility vehicle 2, Tractor]
tall:  # extends above the vertical field of view
  truth: {semantickitti: [50, 70]}
