# The run that docs/tutorial/experiments.md varies, one setting at a time.
data: input.txt
n_layer: 2
max_steps: 1000
eval_every: 200
