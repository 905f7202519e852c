# An 8B agent on SWE-Gym with episodes of 128k tokens, for one node with eight GPUs of 80 GB and Docker.
# It has been validated, and never run.
model: Qwen/Qwen3-8B
context_tokens: 131072
tasks:
  train: SWE-Gym/SWE-Gym
  held_out: 100
env:
  agent: {tool_format: hermes}
  chat_template_kwargs: {enable_thinking: false}
  max_turns: 40
  max_prompt_tokens: 129024
  max_reply_tokens: 2048
gpus: auto
cluster: {expected_gpus: 8}
rollout: {backend: vllm}
executor: {workers: 4, cpus: 8}
learner: {lora: {rank: 32, alpha: 64}}
stages:
  - kind: grpo
    steps: 100
    batch_tasks: 16
    group_size: 4
    lr: 2.0e-5
    checkpoint_every: 1
