# For RL Baselines3 Zoo; docs/guides/algorithms.md has the command. The shipped backbones stay frozen,
# so the Zoo's own saved model is complete.
MazeAttn-v0: &windows
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 8
  n_steps: 80
  batch_size: 320
  n_epochs: 4
  gamma: 0.3
  learning_rate: lin_3e-3
  policy_kwargs: dict(log_std_init=-1, activation_fn=nn.ReLU)

RareAttn-v0: *windows

CueAttn-v0:
  <<: *windows
  n_timesteps: 200000
  gamma: 1.0
