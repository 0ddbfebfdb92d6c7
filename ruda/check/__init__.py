"""`ruda check`: whether an installation computes the right values on its device."""

__all__: list[str] = []
