"""Burn's `optim/simple`: a rule for one tensor, and the adaptor that applies it to a module."""
