"""PyTorch's fused AdamW inside megatron-core's distributed optimizer, with its state exposed as pieces."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardwright.conf.schema import OptimConfig
from shardwright.parallel import mcore
from shardwright.parallel.cpu import cuda_type_names
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import Piece, cut, placement_of

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedAdamW:
    """Each data rank keeps fp32 master weights and moments for its slice of the parameters."""

    def __init__(self, pipeline: Pipeline, optim: OptimConfig) -> None:
        self._pipeline = pipeline
        names: dict[Tensor, str] = {p: name for stage in pipeline.stages for name, p in stage.named_parameters()}
        # Built here, since megatron-core would pick Apex's or Transformer Engine's wherever one is installed.
        self._adam = torch.optim.AdamW(
            [
                {"params": [p for p in names if p.ndim > 1], "weight_decay": optim.weight_decay},
                {"params": [p for p in names if p.ndim == 1], "weight_decay": 0.0},  # norms and biases
            ],
            lr=optim.lr,
            betas=(optim.beta1, optim.beta2),
            eps=optim.eps,
            fused=True,
        )
        config = pipeline.config
        with cuda_type_names(names), torch.no_grad():
            self._sharded = mcore.DistributedOptimizer(
                self._adam,
                mcore.OptimizerConfig(
                    use_distributed_optimizer=True, bf16=config.bf16, params_dtype=config.params_dtype
                ),
                None,
                None,
                model_chunks=pipeline.wrapped,
                per_model_buffers={index: stage.buffers for index, stage in enumerate(pipeline.wrapped)},
                data_parallel_group=mcore.parallel_state.get_data_parallel_group(with_context_parallel=True),
                data_parallel_group_gloo=None,
                data_parallel_group_idx=0,
                distributed_optimizer_instance_id=0,
            )

        self._pieces: dict[str, list[Piece]] = {kind: [] for kind in ("weight", "grad", *MOMENTS)}
        for parameter, master in self._masters():
            # Made now so that a checkpoint loads in place. megatron-core's own `load_state_dict` would give
            # all parameters one `step` tensor, which each of them then advances.
            moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}
            owned = self._sharded._get_model_param_range_map(parameter)["param"]
            gradient = vars(parameter)["main_grad"].view(-1)[owned.start : owned.end]
            for kind, flat in {"weight": master.detach(), "grad": gradient, **moments}.items():
                self._pieces[kind] += cut(names[parameter], placement_of(parameter), flat, owned.start)

    def _masters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter of which this rank owns a slice, with that slice's master weights."""
        sharded = self._sharded
        for parameters, masters in zip(
            sharded.model_fp32_groups + sharded.model_float16_groups,
            sharded.shard_fp32_groups + sharded.shard_fp32_from_float16_groups,
            strict=True,
        ):
            yield from zip(parameters, masters, strict=True)

    def pieces(self, kind: str) -> list[Piece]:
        """This rank's share of the fp32 "weight", "grad", "exp_avg" or "exp_avg_sq", as live views."""
        return self._pieces[kind]

    @torch.no_grad()
    def start(self, updates: int) -> None:
        """Take the pieces as they now are for the state after `updates` updates, and fill the model."""
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        self._sharded._copy_main_params_to_model_params()
        for stage in self._pipeline.wrapped:
            stage.start_param_sync(force_sync=True)

    def squared_norm(self) -> Tensor:
        """This rank's share of the squared gradient norm: the sum over ranks counts each element once."""
        # Row by row, since the rounding error of one long fp32 sum would depend on the layout.
        rows = [piece.values.norm(dim=-1).view(-1) for piece in self._pieces["grad"] if not piece.is_copy]
        return torch.cat([torch.zeros(1, device=self._pipeline.world.device), *rows]).double().square().sum()

    @torch.no_grad()
    def step(self, lr: float, gradient_divisor: float) -> None:
        """Update the master weights with the divided gradients, and gather them into the model."""
        # The fused kernel divides as it reads, by the attribute that `torch.amp.GradScaler` would set.
        vars(self._adam)["grad_scale"] = torch.tensor(gradient_divisor, device=self._pipeline.world.device)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._sharded.prepare_grads()
        self._sharded.step_with_ready_grads()
