description: CNAS's CIFAR ResNet; add +polynomial for encrypted inference
channels: 3
resolutions: [40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50]
choices:
  d: {count: 3, options: [2, 3, 4, 5, 6, 7]}
  ks: {count: 3, options: [3]}
  e: {count: 3, options: [1]}
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, act: relu}
  - &stage
    name: stage1
    block: basic
    repeat: 7
    depth: {choice: d}
    kernel: {choice: ks, index: 0}
    expand: {choice: e, index: 0}
    out: 16
  - {<<: *stage, name: stage2, out: 32, stride: 2, kernel: {choice: ks, index: 1}, expand: {choice: e, index: 1}}
  - {<<: *stage, name: stage3, out: 64, stride: 2, kernel: {choice: ks, index: 2}, expand: {choice: e, index: 2}}
  - {name: pool, block: window_mean}
  - {name: classifier, block: classifier, classes: 10, pool: false}
