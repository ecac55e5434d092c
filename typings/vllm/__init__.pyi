# The part of vLLM that promptwire calls. It is the same in 0.32 and 0.35.
from vllm import envs as envs
