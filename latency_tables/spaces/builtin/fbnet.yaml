description: FBNet for ImageNet
channels: 3
standard_resolution: 224
resolutions: [224]
choices:
  ops:
    count: 22
    options: [skip, k3_e1_g2, k3_e1, k5_e1_g2, k5_e1, k3_e3, k5_e3, k3_e6, k5_e6]
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, stride: 2, act: relu}
  - &stage
    name: stage1
    block: fbnet
    out: 16
    variant:
      choice: ops
      values:
        - {block: skip}
        - {kernel: 3, expand: 1, groups: 2}
        - {kernel: 3, expand: 1}
        - {kernel: 5, expand: 1, groups: 2}
        - {kernel: 5, expand: 1}
        - {kernel: 3, expand: 3}
        - {kernel: 5, expand: 3}
        - {kernel: 3, expand: 6}
        - {kernel: 5, expand: 6}
  - {<<: *stage, name: stage2, out: 24, repeat: 4, stride: 2}
  - {<<: *stage, name: stage3, out: 32, repeat: 4, stride: 2}
  - {<<: *stage, name: stage4, out: 64, repeat: 4, stride: 2}
  - {<<: *stage, name: stage5, out: 112, repeat: 4}
  - {<<: *stage, name: stage6, out: 184, repeat: 4, stride: 2}
  - {<<: *stage, name: stage7, out: 352}
  - {name: head, block: conv, out: 1984, act: relu}
  - {name: classifier, block: classifier, classes: 1000}
