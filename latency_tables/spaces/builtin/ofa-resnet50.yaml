description: Once-for-All ResNet50
channels: 3
standard_resolution: 224
resolutions: [160, 176, 192, 208, 224]
choices:
  d: {count: 5, options: [0, 1, 2]}
  e: {count: 18, options: [0.2, 0.25, 0.35]}
  w: {count: 6, options: [0, 1, 2]}  # widths 0.65, 0.8 and 1
layers:
  - {name: stem, block: conv, kernel: 3, stride: 2, act: relu, out: {choice: w, values: [24, 24, 32]}}
  - {name: stem-residual, block: residual_conv, kernel: 3, act: relu, depth: {choice: d, values: [0, 0, 1]}}
  - {name: stem-out, block: conv, kernel: 3, act: relu, out: {choice: w, values: [40, 48, 64]}}
  - {name: pool, block: max_pool, kernel: 3, stride: 2}
  - name: stage1
    block: bottleneck
    repeat: 4
    depth: {choice: d, values: [2, 3, 4]}
    expand: {choice: e}
    out: {choice: w, index: 2, values: [168, 208, 256]}
  - name: stage2
    block: bottleneck
    repeat: 4
    depth: {choice: d, values: [2, 3, 4]}
    expand: {choice: e}
    out: {choice: w, index: 3, values: [336, 408, 512]}
    stride: 2
  - name: stage3
    block: bottleneck
    repeat: 6
    depth: {choice: d, values: [4, 5, 6]}
    expand: {choice: e}
    out: {choice: w, index: 4, values: [664, 816, 1024]}
    stride: 2
  - name: stage4
    block: bottleneck
    repeat: 4
    depth: {choice: d, values: [2, 3, 4]}
    expand: {choice: e}
    out: {choice: w, index: 5, values: [1328, 1640, 2048]}
    stride: 2
  - {name: classifier, block: classifier, classes: 1000}
