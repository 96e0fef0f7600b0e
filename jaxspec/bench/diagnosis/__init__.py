"""`jaxspec check`: whether speculation keeps its promise on this machine, and why a drafter is not helping."""
