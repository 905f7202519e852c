# What `repairgym doctor --gpu` runs. SFT moves a tiny model far, so the GRPO step fails unless the sampler follows.
scratch: {width: 128, layers: 2, heads: 2}
tasks: {train: "builtin:micro:40", held_out: 4}
env: {reply_format: whole, max_prompt_tokens: 200, max_reply_tokens: 56}
base: {formats: [whole]}
rollout: {gpus: 1, gpu_memory_share: 0.3}
learner: {gpus: 1, zero_stage: 2}
cluster: {dashboard: false, max_restarts: 0}
logging: {tensorboard: false}
stages:
  - {kind: sft, steps: 20, lr: 3.0e-3}
  - {kind: grpo, steps: 1, batch_tasks: 4, group_size: 4}
