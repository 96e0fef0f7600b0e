"""The building blocks of targets and drafters. They declare their weights by shape; `jaxspec.convert` fills them."""
