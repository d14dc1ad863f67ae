"""Learns and predicts how a runtime fuses a model's nodes into kernels, and what each costs.

A *node* is an operator in a model file. A *kernel* is a routine that the runtime really calls. It
stands for one node or for several that were fused, such as a convolution with its activation.

A *kernel family* is a set of kernels that run the same code and differ only in their sizes, so that
one cost model fits them all. Its name joins the runtime's name for the kernel, the variant and the
number type, as in "nchwc.Conv depthwise" or "CONV_2D dense (int8)".

A *tensor layout* is the order of a tensor's elements in memory. It is either *plain*, as the model
file says, or *blocked*, which is a runtime's own order (onnxruntime's NCHWc, for one). A change of
layout is a kernel too, though it stands for no node.

Pricing a model needs only NumPy, and goes through these modules in turn:

    conditions, rules   decide, for each node, which kernel it runs in
    fusion              groups the nodes into kernels, and adds the changes of layout
    geometry, features  give each kernel a family and a row of named numbers
    costs, trees        turn that row into milliseconds
    pricing             ties those steps together, and says what has no price

Building a table also uses SciPy and scikit-learn:

    profiles            matches what a profiler reports with the model's graph
    levelling           turns profiled times into shares of an undisturbed run
    rule_learning       fits the fusion rules
    cost_learning       fits each family's cost, with the trees from `boosting`
"""
