"""The fused GPU kernel: it runs an estimator's rule on tiles in registers, in Pallas for Mosaic GPU.

`plan` deals rows to threads, `program` finds them in memory, `tiles` solves them and `launches`
puts these together. `machine` is the card, and `interpreter` stands in for it on a CPU.
"""
