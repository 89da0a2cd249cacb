"""What settings and model descriptions contribute to the keys of stored stages, models and plans.

Keys are part of the stored format, so they hold only words that are stored anyway: the names of settings and of
model.json's entries, and each stage's `kind`. A field that is added later enters a key only where it has an effect.
"""

from typing import Any

from pydantic import BaseModel

# Format 1 put these in every key. Any other field is left out while it has its default.
_ALWAYS_KEYED = frozenset(
    """
    epochs steps seconds batch optimizer lr momentum weight_decay warmup drop_every smoothing augment
    least_area flip turn rotate shear colour hue colour_chance grey solarize erase
    format task architecture classes decoding read_size crop size mean std stem_stride taps temperature encoding
    label_shape kind values ignored palette blurred
    labels class_level image_column label_column label_case image_folder bands value_range max_pixels max_file_bytes
    seed read index init model label_actors_per_gpu inline precision compile checkpoint_every feed_memory_mb
    labeled unlabeled val test shots hold_out ignore_label preset auto teacher teacher_size student
    baseline_model supervised pretrain rounds images finetune pseudo_labels
    data split_classes probe_train probe_val probe_test probe_shots probe_lr transfer intransigence objective method
    strength schedule backbone_rate projector_rate projector_width freeze_norms
    command settings space cases range log_range
    """.split()  # noqa: SIM905
)

# Later fields whose default is not what format 1 did. They are left out at the value that is.
AS_IN_FORMAT_1 = {"framing": "centre"}


def keyed(model: BaseModel, **dump_options: Any) -> dict[str, Any]:
    """The model's content as it enters a key. The options are those of `model_dump`."""
    return _without_idle_fields(model, model.model_dump(**dump_options))  # type: ignore[no-any-return]


def _without_idle_fields(value: Any, dumped: Any) -> Any:
    if isinstance(value, BaseModel):
        names = [name for name in dumped if _is_keyed(value, name)]
        return {name: _without_idle_fields(getattr(value, name), dumped[name]) for name in names}
    if isinstance(value, list) and isinstance(dumped, list):
        return list(map(_without_idle_fields, value, dumped))
    return dumped


def _is_keyed(model: BaseModel, name: str) -> bool:
    default = type(model).model_fields[name].get_default(call_default_factory=True)
    return name in _ALWAYS_KEYED or getattr(model, name) != AS_IN_FORMAT_1.get(name, default)
