# A 30B mixture of experts as an agent on SWE-Gym with episodes of 64k tokens, for two nodes with eight GPUs of 80 GB
# each and Docker. It has been validated, and never run.
model: Qwen/Qwen3-Coder-30B-A3B-Instruct
tasks:
  train: SWE-Gym/SWE-Gym
  held_out: 100
env:
  agent: {tool_format: qwen3_xml}
  max_turns: 40
  max_prompt_tokens: 63488
  max_reply_tokens: 2048
gpus: auto
cluster: {expected_gpus: 16}
rollout: {backend: vllm}
executor: {workers: 8, cpus: 8, sessions: 32}
learner: {lora: {rank: 32, alpha: 64}}
stages:
  - kind: grpo
    steps: 100
    batch_tasks: 48
    group_size: 4
    lr: 2.0e-5
    max_staleness: 1
    checkpoint_every: 1
