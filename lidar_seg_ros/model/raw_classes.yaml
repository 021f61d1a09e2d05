# The raw class ids of each label space. A2D2 defines only colours: its ids are the indices into class_list.json.
semantickitti: {
  0: unlabeled, 1: outlier, 10: car, 11: bicycle, 13: bus, 15: motorcycle, 16: on-rails, 18: truck,
  20: other-vehicle, 30: person, 31: bicyclist, 32: motorcyclist, 40: road, 44: parking, 48: sidewalk,
  49: other-ground, 50: building, 51: fence, 52: other-structure, 60: lane-marking, 70: vegetation, 71: trunk,
  72: terrain, 80: pole, 81: traffic-sign, 99: other-object, 252: moving-car, 253: moving-bicyclist,
  254: moving-person, 255: moving-motorcyclist, 256: moving-on-rails, 257: moving-bus, 258: moving-truck,
  259: moving-other-vehicle}
nuscenes: {
  0: noise, 1: animal, 2: human.pedestrian.adult, 3: human.pedestrian.child,
  4: human.pedestrian.construction_worker, 5: human.pedestrian.personal_mobility,
  6: human.pedestrian.police_officer, 7: human.pedestrian.stroller, 8: human.pedestrian.wheelchair,
  9: movable_object.barrier, 10: movable_object.debris, 11: movable_object.pushable_pullable,
  12: movable_object.trafficcone, 13: static_object.bicycle_rack, 14: vehicle.bicycle, 15: vehicle.bus.bendy,
  16: vehicle.bus.rigid, 17: vehicle.car, 18: vehicle.construction, 19: vehicle.emergency.ambulance,
  20: vehicle.emergency.police, 21: vehicle.motorcycle, 22: vehicle.trailer, 23: vehicle.truck,
  24: flat.driveable_surface, 25: flat.other, 26: flat.sidewalk, 27: flat.terrain, 28: static.manmade,
  29: static.other, 30: static.vegetation, 31: vehicle.ego}
a2d2: {
  0: Car 1, 1: Car 2, 2: Car 3, 3: Car 4, 4: Bicycle 1, 5: Bicycle 2, 6: Bicycle 3, 7: Bicycle 4, 8: Pedestrian 1,
  9: Pedestrian 2, 10: Pedestrian 3, 11: Truck 1, 12: Truck 2, 13: Truck 3, 14: Small vehicles 1,
  15: Small vehicles 2, 16: Small vehicles 3, 17: Traffic signal 1, 18: Traffic signal 2, 19: Traffic signal 3,
  20: Traffic sign 1, 21: Traffic sign 2, 22: Traffic sign 3, 23: Utility vehicle 1, 24: Utility vehicle 2,
  25: Sidebars, 26: Speed bumper, 27: Curbstone, 28: Solid line, 29: Irrelevant signs, 30: Road blocks, 31: Tractor,
  32: Non-drivable street, 33: Zebra crossing, 34: Obstacles / trash, 35: Poles, 36: RD restricted area,
  37: Animals, 38: Grid structure, 39: Signal corpus, 40: Drivable cobblestone, 41: Electronic traffic,
  42: Slow drive area, 43: Nature object, 44: Parking area, 45: Sidewalk, 46: Ego car, 47: Painted driv. instr.,
  48: Traffic guide obj., 49: Dashed line, 50: RD normal street, 51: Sky, 52: Buildings, 53: Blurred area,
  54: Rain dirt}
