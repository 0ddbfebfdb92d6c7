"""The update rules, one family a file. In the formulas p is the parameter and g its gradient.

`weight_decay` adds `weight_decay·p` to g, unless the rule says that it is decoupled.
"""
