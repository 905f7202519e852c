# BoostAPR with a 7B model on SWE-Gym, for one node with eight GPUs of 80 GB and Docker.
# It has been validated, and never run.
model: Qwen/Qwen2.5-Coder-7B-Instruct
tasks:
  train: SWE-Gym/SWE-Gym
  held_out: 100
env: {reply_format: diff, reasoning: true, max_prompt_tokens: 8192, max_reply_tokens: 1024}
gpus: auto
cluster: {expected_gpus: 8}
rollout: {backend: vllm}
executor: {workers: 4, cpus: 8}
learner: {lora: {rank: 64, alpha: 128}}
stages:
  - kind: demonstrations
    teacher: {model: teacher, endpoint: "http://localhost:8000/v1", concurrency: 16}
  - {kind: sft, epochs: 3, batch_tasks: 32, lr: 1.0e-4}
  - {kind: samples, group_size: 4}
  - {kind: sequence_reward, start_from: base, epochs: 5, batch_tasks: 16, lr: 5.0e-5, head_lr: 1.0e-3}
  - {kind: line_reward, start_from: base, epochs: 5, batch_tasks: 16, lr: 5.0e-5, head_lr: 1.0e-3}
  - kind: ppo
    steps: 300
    batch_tasks: 32
    group_size: 4
    critic_warmup_steps: 10
    gae_horizon: 1.0
    max_staleness: 2
    rewards:
      - {kind: learned, sequence: sequence_reward, line: line_reward}
      - {kind: format}
