description: Small ResNets for 32 px images and a few million MACs
channels: 3
standard_resolution: 32
resolutions: [24, 28, 32]
choices:
  d: {count: 3, options: [1, 2, 3]}
  e: {count: 9, options: [0.5, 0.75, 1]}
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, act: relu}
  - &stage {name: stage1, block: basic, repeat: 3, depth: {choice: d}, expand: {choice: e}, out: 32, stride: 2}
  - {<<: *stage, name: stage2, out: 48}
  - {<<: *stage, name: stage3, out: 96}
  - {name: classifier, block: classifier, classes: 10}
