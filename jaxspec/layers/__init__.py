"""The layers of targets and drafters. A layer declares its weights' shapes, and `jaxspec.convert` loads them."""
