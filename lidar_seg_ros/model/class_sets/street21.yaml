# SemanticKITTI's 19 classes in their order, then other-object (any other obstacle) and noise (snow, spray and dust).
# As in semantickitti19, nuScenes and A2D2 supply partial labels for training and are not scored.
car:
  truth: {semantickitti: [10, 252]}
  taught_by: {nuscenes: [17, 20, 31], a2d2: [Car 1, Car 2, Car 3, Car 4, Ego car]}
bicycle:
  truth: {semantickitti: [11]}
  taught_by: &bicycles {nuscenes: [14], a2d2: [Bicycle 1, Bicycle 2, Bicycle 3, Bicycle 4]}
motorcycle:
  truth: {semantickitti: [15]}
  taught_by: &motorcycles {nuscenes: [21], a2d2: [Small vehicles 1, Small vehicles 2, Small vehicles 3]}
truck:
  truth: {semantickitti: [18, 258]}
  taught_by: {nuscenes: [23], a2d2: [Truck 1, Truck 2, Truck 3]}
other-vehicle:
  truth: {semantickitti: [20, 13, 16, 256, 257, 259]}
  taught_by: {nuscenes: [15, 16, 18, 22], a2d2: [Utility vehicle 1, Utility vehicle 2, Tractor]}
person:
  truth: {semantickitti: [30, 254]}
  taught_by: {nuscenes: [2, 3, 4, 6], a2d2: [Pedestrian 1, Pedestrian 2, Pedestrian 3]}
bicyclist:
  truth: {semantickitti: [31, 253]}
  taught_by: *bicycles
motorcyclist:
  truth: {semantickitti: [32, 255]}
  taught_by: *motorcycles
road:
  truth: {semantickitti: [40, 60]}
  taught_by:
    nuscenes: [24]
    a2d2: [RD normal street, RD restricted area, Zebra crossing, Solid line, Dashed line, Painted driv. instr.,
           Slow drive area, Drivable cobblestone]
parking:
  truth: {semantickitti: [44]}
  taught_by: {nuscenes: [24], a2d2: [Parking area]}
sidewalk:
  truth: {semantickitti: [48]}
  taught_by: {nuscenes: [25, 26], a2d2: [Sidewalk, Curbstone]}
other-ground:
  truth: {semantickitti: [49]}
  taught_by: {nuscenes: [25]}
building:
  truth: {semantickitti: [50]}
  taught_by: {semantickitti: [52], nuscenes: [28], a2d2: [Buildings]}
fence:
  truth: {semantickitti: [51]}
  taught_by: {semantickitti: [52], nuscenes: [9, 28], a2d2: [Grid structure]}
vegetation:
  truth: {semantickitti: [70]}
  taught_by: {nuscenes: [30], a2d2: [Nature object]}
trunk:
  truth: {semantickitti: [71]}
  taught_by: {nuscenes: [30], a2d2: [Nature object]}
terrain:
  truth: {semantickitti: [72]}
  taught_by: {nuscenes: [25, 27], a2d2: [Nature object]}
pole:
  truth: {semantickitti: [80]}
  taught_by: {nuscenes: [28], a2d2: [Poles]}
traffic-sign:
  truth: {semantickitti: [81]}
  taught_by: {nuscenes: [28], a2d2: [Traffic sign 1, Traffic sign 2, Traffic sign 3, Irrelevant signs]}
other-object:
  truth: {semantickitti: [99]}
  taught_by:
    semantickitti: [52]
    nuscenes: [1, 9, 10, 11, 12, 28]
    a2d2: [Obstacles / trash, Road blocks, Traffic guide obj., Animals]
noise:
  truth: {semantickitti: [1]}
