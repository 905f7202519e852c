# All of BoostAPR with a real pretrained model, on a CPU. It shows the method's parts, and is far too short to gain much.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: auto
tasks:
  train: google-research-datasets/mbpp:full:test
  inject: 1
  held_out: 48
env: {reply_format: edits, max_prompt_tokens: 640, max_reply_tokens: 80}
base: {formats: [edits]}
executor: {max_timeouts: 1}
learner: {micro_batch_tokens: 768}
stages:
  - {kind: demonstrations, tasks: 96, references: true}
  - {kind: sft, epochs: 1, batch_tasks: 8, lr: 1.0e-4, warmup_steps: 2, final_lr_share: 0.2}
  - {kind: samples, tasks: 32, held_out_tasks: 16, group_size: 4, temperature: 0.8}
  - {kind: sequence_reward, epochs: 1, batch_tasks: 4, lr: 3.0e-5, head_lr: 1.0e-3}
  - {kind: line_reward, epochs: 1, batch_tasks: 4, lr: 3.0e-5, head_lr: 1.0e-3}
  - kind: ppo
    steps: 3
    batch_tasks: 6
    group_size: 4
    temperature: 0.8
    critic: shared
    critic_lr: 1.0e-4
    center: group
    audit: {share: 0.5}
    rewards:
      - {kind: learned, sequence: sequence_reward, line: line_reward}
      - {kind: format}
