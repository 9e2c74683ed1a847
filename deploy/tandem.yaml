# What the `ray up` configs serve. Any flag of `tandem serve` can be a key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda
prefill: 1
decode: 1
# min-prefill: 0  # lets prompts run on either role, and the prefill role come and go
actors-per-device: 1
shutdown-timeout: 30
host: 0.0.0.0
port: 8000
