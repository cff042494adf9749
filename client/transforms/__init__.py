"""Function transforms: `grad` and `function`."""
