"""`scan=True`: a model's repeated blocks become one `exjax.scan` node, over stacks of their weights."""
