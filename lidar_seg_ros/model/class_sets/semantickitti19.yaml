# The classes of the SemanticKITTI single-scan benchmark.
car: {predicted: [car], truth: {semantickitti: [10, 252]}}
bicycle: {predicted: [bicycle], truth: {semantickitti: [11]}}
motorcycle: {predicted: [motorcycle], truth: {semantickitti: [15]}}
truck: {predicted: [truck], truth: {semantickitti: [18, 258]}}
other-vehicle: {predicted: [other-vehicle], truth: {semantickitti: [13, 16, 20, 256, 257, 259]}}
person: {predicted: [person], truth: {semantickitti: [30, 254]}}
bicyclist: {predicted: [bicyclist], truth: {semantickitti: [31, 253]}}
motorcyclist: {predicted: [motorcyclist], truth: {semantickitti: [32, 255]}}
road: {predicted: [road], truth: {semantickitti: [40, 60]}}
parking: {predicted: [parking], truth: {semantickitti: [44]}}
sidewalk: {predicted: [sidewalk], truth: {semantickitti: [48]}}
other-ground: {predicted: [other-ground], truth: {semantickitti: [49]}}
building: {predicted: [building], truth: {semantickitti: [50]}}
fence: {predicted: [fence], truth: {semantickitti: [51]}}
vegetation: {predicted: [vegetation], truth: {semantickitti: [70]}}
trunk: {predicted: [trunk], truth: {semantickitti: [71]}}
terrain: {predicted: [terrain], truth: {semantickitti: [72]}}
pole: {predicted: [pole], truth: {semantickitti: [80]}}
traffic-sign: {predicted: [traffic-sign], truth: {semantickitti: [81]}}
