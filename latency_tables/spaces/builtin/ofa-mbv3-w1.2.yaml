description: Once-for-All MobileNetV3, width 1.2
channels: 3
standard_resolution: 224
resolutions: [160, 176, 192, 208, 224]
choices:
  d: {count: 5, options: [2, 3, 4]}
  ks: {count: 20, options: [3, 5, 7]}
  e: {count: 20, options: [3, 4, 6]}
layers:
  - {name: stem, block: conv, out: 24, kernel: 3, stride: 2, act: hswish}
  - {name: first, block: mbconv, out: 24, kernel: 3, expand: 1, act: relu}
  - &stage
    name: stage1
    block: mbconv
    repeat: 4
    depth: {choice: d}
    kernel: {choice: ks}
    expand: {choice: e}
    out: 32
    stride: 2
    act: relu
  - {<<: *stage, name: stage2, out: 48, se: true}
  - {<<: *stage, name: stage3, out: 96, act: hswish}
  - {<<: *stage, name: stage4, out: 136, act: hswish, se: true, stride: 1}
  - {<<: *stage, name: stage5, out: 192, act: hswish, se: true}
  - {name: head, block: conv, out: 1152, act: hswish}
  - {name: pool, block: global_mean}
  - {name: mix, block: conv, out: 1536, act: hswish, bn: false}
  - {name: classifier, block: classifier, classes: 1000, pool: false}
