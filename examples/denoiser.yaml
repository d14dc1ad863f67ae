description: Restores a noisy grey picture, and gives one of the same size
channels: 1
resolutions: [128]
choices:
  depth: [1, 2, 3, 4]
  kernel: [3, 5]
  dilation: [1, 2, 4]
  expand: [1, 2, 3]
blocks:
  context:  # A local and a dilated branch are joined, and added to the input.
    - {op: conv, out: $in * $expand, act: relu, name: wide}
    - {op: conv, out: $in, groups: $in, kernel: $kernel, name: near}
    - {op: conv, from: wide, out: $in, groups: $in, kernel: 3, dilation: $dilation}
    - {op: concat, with: near}
    - {op: relu}
    - {op: conv, out: $input}
    - {op: add, with: input}
layers:
  - {name: stem, block: conv, out: 16, kernel: 3, stride: 2, act: relu}
  - &stage
    name: fine
    block: context
    depth: {choice: depth}
    kernel: {choice: kernel}
    dilation: {choice: dilation}
    expand: {choice: expand}
  - {name: down, block: conv, out: 32, kernel: 3, stride: 2, act: relu}
  - {<<: *stage, name: coarse}
  - {name: up, block: upsample, factor: 4, smooth: true}
  - {name: picture, block: conv, out: 1, kernel: 3, bn: false, bias: true}
