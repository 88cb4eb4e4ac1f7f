"""`softmax_dropout`, in attention's layers: ops.py calls planner.py, which hands a problem to cpu.py or gpu.py."""
