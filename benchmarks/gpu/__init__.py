"""`make gpu-check` and `make gpu-compile`. They import nothing that a bare GPU host lacks."""
