import inspect
from unittest import mock

import pytest

import ranca_jax
from ranca_jax.options import Options, parse_options


def test_parse_options_rejects_unknown_name():
    with pytest.raises(ranca_jax.RancaError, match="diamter: unknown key"):
        parse_options(diamter=12)


@pytest.mark.parametrize(
    "function_name", ["segment", "segment_files", "measure", "forecast", "suggest", "finetune"]
)
def test_public_function_forwards_every_option_keyword(function_name, tmp_path, monkeypatch):
    function = getattr(ranca_jax, function_name)
    parameters = inspect.signature(function).parameters
    expected = {name: object() for name in parameters if name in Options.model_fields}
    if function_name == "measure":  # its `labels` is an input path, not the option
        del expected["labels"]
    required = {
        name: tmp_path / name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
    }
    validate_settings = mock.Mock(side_effect=ranca_jax.RancaError("stop after parsing"))
    monkeypatch.setattr("ranca_jax.options.validate_settings", validate_settings)
    with pytest.raises(ranca_jax.RancaError, match="stop after parsing"):
        function(**required, **expected)
    assert validate_settings.call_args.args[1].items() >= expected.items()
