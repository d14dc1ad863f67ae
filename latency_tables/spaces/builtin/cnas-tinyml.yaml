description: CNAS TinyML, MobileNetV3 at width 1.0 for 10 classes
channels: 3
resolutions: [40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92, 96, 100, 104]
choices:
  d: {count: 5, options: [2, 3, 4]}
  ks: {count: 20, options: [3, 5, 7]}
  e: {count: 20, options: [3, 4, 6]}
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, stride: 2, act: hswish}
  - {name: first, block: mbconv, out: 16, kernel: 3, expand: 1, act: relu}
  - &stage
    name: stage1
    block: mbconv
    repeat: 4
    depth: {choice: d}
    kernel: {choice: ks}
    expand: {choice: e}
    out: 24
    stride: 2
    act: relu
  - {<<: *stage, name: stage2, out: 40, se: true}
  - {<<: *stage, name: stage3, out: 80, act: hswish}
  - {<<: *stage, name: stage4, out: 112, act: hswish, se: true, stride: 1}
  - {<<: *stage, name: stage5, out: 160, act: hswish, se: true}
  - {name: head, block: conv, out: 960, act: hswish}
  - {name: pool, block: global_mean}
  - {name: mix, block: conv, out: 1280, act: hswish, bn: false}
  - {name: classifier, block: classifier, classes: 10, pool: false}
