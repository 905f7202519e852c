# BoostAPR with a small coder model and LoRA, on bugs put into MBPP, for one GPU of 40 GB.
# It has been validated, and never run.
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
tasks:
  train: google-research-datasets/mbpp:full:test
  inject: 4
  held_out: 200
  benchmarks: {humanevalfix: "bigcode/humanevalpack:python"}
env: {reply_format: diff, max_prompt_tokens: 1024, max_reply_tokens: 256}
gpus: auto
cluster: {expected_gpus: 1}
rollout: {backend: vllm}
learner: {lora: {rank: 64, alpha: 128}}
stages:
  - {kind: demonstrations, tasks: 600}
  - {kind: sft, epochs: 3, batch_tasks: 32, lr: 1.0e-4}
  - {kind: samples, group_size: 4}
  - {kind: sequence_reward, reads: task, epochs: 5, batch_tasks: 16, lr: 5.0e-5, head_lr: 1.0e-3}
  - {kind: line_reward, reads: task, epochs: 5, batch_tasks: 16, lr: 5.0e-5, head_lr: 1.0e-3}
  - kind: ppo
    steps: 100
    batch_tasks: 32
    group_size: 4
    critic_warmup_steps: 5
    gae_horizon: 1.0
    rewards:
      - {kind: learned, sequence: sequence_reward, line: line_reward}
      - {kind: format}
