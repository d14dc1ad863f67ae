"""Training on real images: one net, or a supernet whose subnets share its weights."""
