"""What searches share: costs, accuracy sources and evolution. None of it knows of HTTP."""

SOURCES = "ofa, ofa:PATH, a file of measured nets, supernet:PATH, train:DIR or module:function"
"""The kinds of accuracy source, as help texts and messages list them."""
