"""The GPU kernel's real code, run on a CPU.

`cards` compiles a launch for a described card, `ptx` reads the result, and `threads` runs it with the help of
`arithmetic` and `memory`. `bridge` lets a JAX program call all that. The reference is NVIDIA's "Parallel Thread
Execution ISA".
"""


class Fault(Exception):
    """The kernel did something that a card would refuse, or whose outcome a card leaves open."""
