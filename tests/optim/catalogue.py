"""Every public name of `optax` and `optax.contrib`, and how its documentation says to use it."""

import dataclasses
import inspect
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from optax import contrib

RATE = 0.05
SGD = optax.sgd(RATE, momentum=0.5)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.1))
MASK = {"bias": False, "weight": True}
LABELS = {"bias": "plain", "weight": "adam"}
BY_LABEL = {"plain": SGD, "adam": optax.adam(RATE)}


@dataclasses.dataclass(frozen=True)
class Use:
    """One way to train with a name.

    Attributes:
        fields: The arguments to call it with.
        build: Makes a whole optimizer from the name's function. With one, a Rule has no meaning.
        asks: The keywords that its documentation passes to `update`.
        evaluated: From the parameters and the state to the weights that it says to evaluate.
        refusal: What the SetupError must say, for one that is refused.
    """

    fields: dict = dataclasses.field(default_factory=dict)
    build: Callable | None = None
    asks: tuple[str, ...] = ()
    evaluated: Callable | None = None
    refusal: str | None = None


def whole(**fields):
    return Use(fields)


def before_sgd(*arguments, **fields):
    """A building block, which does not descend on its own."""
    return Use(build=lambda make: optax.chain(make(*arguments, **fields), SGD))


def after_sgd(*arguments, asks=(), **fields):
    return Use(build=lambda make: optax.chain(SGD, make(*arguments, **fields)), asks=asks)


def schedule_free_weights(params, state):
    return contrib.schedule_free_eval_params(state, params)


def muon_on_the_matrix(scale_by_muon):
    axes = {"bias": optax.MaskedNode(), "weight": contrib.MuonDimensionNumbers()}
    return optax.chain(optax.masked(scale_by_muon(weight_dimension_numbers=axes), MASK), SGD)


def is_even(step):
    return step % 2 == 0


def each(names, use):
    return dict.fromkeys(names.split(), use)


SEARCH = ("value", "grad", "value_fn")
PRIVATE = {"l2_norm_clip": 1.0, "noise_multiplier": 0.1, "key": 0}

USES = {
    **each(
        """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb
        lars lion nadam nadamw novograd optimistic_adam optimistic_adam_v2
        optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd signum sm3 yogi
        scale_by_learning_rate acprop ademamix adopt dadapt_adamw dog dowg galore madgrad muon
        prodigy simplified_ademamix""",
        whole(learning_rate=RATE),
    ),
    **each(
        """centralize identity normalize normalize_by_update_norm scale_by_acprop scale_by_adadelta
        scale_by_adam scale_by_adamax scale_by_adan scale_by_ademamix scale_by_adopt
        scale_by_amsgrad scale_by_belief scale_by_cocob scale_by_distance_over_gradients
        scale_by_factored_rms scale_by_galore scale_by_lbfgs scale_by_lion
        scale_by_novograd scale_by_optimistic_gradient scale_by_param_block_norm
        scale_by_param_block_rms scale_by_radam scale_by_rms scale_by_rss scale_by_sign
        scale_by_simplified_ademamix scale_by_sm3 scale_by_stddev scale_by_trust_ratio
        scale_by_yogi set_to_zero zero_nans""",
        before_sgd(),
    ),
    **each(
        """adaptive_grad_clip add_decayed_weights clip clip_by_block_rms clip_by_global_norm ema
        scale scale_by_madgrad scale_by_rprop trace""",
        before_sgd(0.3),
    ),
    "add_noise": before_sgd(0.01, 0.55, key=0),
    "noisy_sgd": whole(learning_rate=RATE, key=0),
    "cocob": whole(),
    "scale_by_muon": Use(build=muon_on_the_matrix),
    "scale_by_schedule": before_sgd(optax.linear_schedule(1.0, 0.1, 5)),
    "stateless": before_sgd(lambda updates, params: optax.tree.add(updates, params)),
    "stateless_with_tree_map": before_sgd(jnp.add),
    "keep_params_nonnegative": after_sgd(),
    "freeze": after_sgd(MASK),
    # Wrappers.
    "chain": Use(build=lambda chain: chain(optax.clip(0.1), SGD)),
    "named_chain": Use(build=lambda chain: chain(("clip", optax.clip(0.1)), ("sgd", SGD))),
    "with_extra_args_support": whole(tx=SGD),
    "apply_if_finite": whole(inner=SGD, max_consecutive_errors=2),
    "masked": Use(build=lambda masked: optax.chain(masked(optax.trace(0.9), MASK), SGD)),
    "selective_transform": whole(optimizer=SGD, freeze_mask=MASK),
    "conditionally_mask": whole(inner=SGD, should_transform_fn=is_even),
    "conditionally_transform": before_sgd(optax.scale(2.0), is_even),
    "mechanize": whole(base_optimizer=optax.adam(1.0), s_init=0.1),
    **each("flatten split_real_and_imaginary", whole(inner=optax.adam(RATE))),
    **each("partition multi_transform", whole(transforms=BY_LABEL, param_labels=LABELS)),
    **each(
        "inject_hyperparams inject_stateful_hyperparams",
        Use(build=lambda inject: inject(optax.sgd)(optax.linear_schedule(RATE, 0.0, 9))),
    ),
    # Those that measure.
    "snapshot": after_sgd("norm", optax.tree.norm),
    "monitor": after_sgd({"norm": optax.tree.norm}),
    "measure_with_ema": Use(
        build=lambda ema: optax.chain(SGD, optax.monitor({"norm": ema(optax.tree.norm, 0.9)}))
    ),
    # Those that count micro-steps.
    "MultiSteps": whole(opt=optax.adam(RATE), every_k_schedule=2),
    "apply_every": after_sgd(2),
    # Those that read the loss.
    "polyak_sgd": Use(asks=("value",)),
    "scale_by_polyak": Use(build=lambda scale: optax.chain(scale(), SGD), asks=("value",)),
    **each("momo momo_adam", Use({"learning_rate": RATE}, asks=("value",))),
    # Its best value stays infinite until the first two losses are in.
    "reduce_on_plateau": after_sgd(patience=1, rtol=0.9, accumulation_size=2, asks=("value",)),
    # Those that call the loss.
    "lbfgs": Use(asks=SEARCH),
    **each(
        "scale_by_backtracking_linesearch scale_by_zoom_linesearch",
        Use(build=lambda search: optax.chain(optax.sgd(1.0), search(10)), asks=SEARCH),
    ),
    "sophia": Use({"learning_rate": RATE, "gamma": 5.0, "update_interval": 2}, asks=("obj_fn",)),
    "hutchinson_estimator_diag_hessian": Use(
        build=lambda estimator: contrib.sophia(
            RATE, gamma=500.0, hessian_diagonal_fn=estimator(jax.random.key(3))
        ),
        asks=("obj_fn",),
    ),
    "sam opaque": Use(
        {"optimizer": SGD, "adv_optimizer": ASCENT, "opaque_mode": True}, asks=("grad_fn",)
    ),
    # Those whose weights for evaluation differ.
    "sam": Use({"optimizer": SGD, "adv_optimizer": ASCENT}),
    "lookahead": Use(
        {"fast_optimizer": SGD, "sync_period": 2, "slow_step_size": 0.5},
        evaluated=lambda params, state: params.slow,
    ),
    "schedule_free": Use(
        {"base_optimizer": optax.sgd(RATE), "learning_rate": RATE}, evaluated=schedule_free_weights
    ),
    **each(
        "schedule_free_adamw schedule_free_sgd",
        Use({"learning_rate": RATE}, evaluated=schedule_free_weights),
    ),
    # Those that need a gradient for each example.
    "differentially_private_aggregate": Use(PRIVATE, refusal="loss_and_gradient"),
    "dpsgd": Use({"learning_rate": RATE, **PRIVATE}, refusal="loss_and_gradient"),
}
"""By name. What follows a space tells two uses of one name apart."""

NOT_OPTIMIZERS = """
    ArrayTree MaskOrFn OptState Params ScalarOrSchedule Schedule ShouldSkipUpdateFunction
    TransformInitFn TransformUpdateExtraArgsFn TransformUpdateFn Updates WrappedSchedule

    constant_schedule cosine_decay_schedule cosine_onecycle_schedule exponential_decay
    join_schedules linear_onecycle_schedule linear_schedule piecewise_constant_schedule
    piecewise_interpolate_schedule polynomial_schedule sgdr_schedule warmup_constant_schedule
    warmup_cosine_decay_schedule warmup_exponential_decay_schedule

    convex_kl_divergence cosine_distance cosine_similarity ctc_loss ctc_loss_with_forward_probs
    generalized_kl_divergence hinge_loss huber_loss kl_divergence l2_loss log_cosh ntxent
    safe_softmax_cross_entropy sigmoid_binary_cross_entropy sigmoid_focal_loss smooth_labels
    softmax_cross_entropy softmax_cross_entropy_with_integer_labels squared_error

    apply_updates bias_correction global_norm incremental_update init_empty_state
    matrix_inverse_pth_root microbatch multi_normal nnls per_example_global_norm_clip
    per_example_layer_norm_clip periodic_update power_iteration safe_increment safe_int32_increment
    safe_norm safe_root_mean_squares scale_gradient schedule_free_eval_params skip_large_updates
    skip_not_finite tree_map_params update_infinity_moment update_moment
    update_moment_per_elem_norm value_and_grad_from_state
"""
"""Types, schedules, losses and helpers."""


def public_names():
    """All but modules and named tuples, which are states and other records."""
    found = {}
    for module in (optax, contrib):
        for name, value in vars(module).items():
            is_record = inspect.isclass(value) and issubclass(value, tuple)
            if not (name.startswith("_") or is_record or isinstance(value, types.ModuleType)):
                found[name] = value
    return found


def function_of(case):
    return public_names()[case.split()[0]]


def transformation(case):
    use = USES[case]
    if use.build is not None:
        return use.build(function_of(case))
    return function_of(case)(**use.fields)
