description: Once-for-All ProxylessNAS, width 1.0
channels: 3
standard_resolution: 224
resolutions: [160, 176, 192, 208, 224]
choices:
  d: {count: 6, options: [2, 3, 4]}  # the sixth has no effect: the last stage is one block
  ks: {count: 21, options: [3, 5, 7]}
  e: {count: 21, options: [3, 4, 6]}
layers:
  - {name: stem, block: conv, out: 32, kernel: 3, stride: 2, act: relu6, eps: 0.001}
  - &block {name: first, block: mbconv, out: 16, kernel: 3, expand: 1, act: relu6, eps: 0.001}
  - &stage
    <<: *block
    name: stage1
    repeat: 4
    depth: {choice: d}
    kernel: {choice: ks}
    expand: {choice: e}
    out: 24
    stride: 2
  - {<<: *stage, name: stage2, out: 40}
  - {<<: *stage, name: stage3, out: 80}
  - {<<: *stage, name: stage4, out: 96, stride: 1}
  - {<<: *stage, name: stage5, out: 192}
  - {<<: *block, name: stage6, out: 320, kernel: {choice: ks}, expand: {choice: e}}
  - {name: head, block: conv, out: 1280, act: relu6, eps: 0.001}
  - {name: classifier, block: classifier, classes: 1000}
