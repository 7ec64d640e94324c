"""Steadyserve against llama.cpp, end to end, through one OpenAI load generator."""
