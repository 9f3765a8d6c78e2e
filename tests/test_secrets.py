"""Reports get pasted in public."""

import pytest

from loaderdoctor import Command
from loaderdoctor.model import secrets
from loaderdoctor.objects.frames import describe_error
from tests.support import cli


def test_a_key_that_names_a_field_is_not_hidden():
    secrets.remember_arguments(
        ["--key", "pictures", "--api-key", "lowercase", "db.password=letmein"]
    )
    assert secrets.redact("pictures lowercase letmein") == "pictures *** ***"


def test_secrets_stay_out_of_messages():
    done = cli("check", "fixtures.saboteurs:raises_with_secret('sk-123456')", MY_TOKEN="tok-abcdef")
    assert "PermissionError: *** and *** refused by db://me:***@host" in done.stderr


@pytest.mark.parametrize(
    "message",
    [
        "cannot clone https://Zq81xWv0PLm3@example.com/data.git",
        "connection failed: host=db password=Zq81xWv0 user=me",
        "postgres://me:Zq81/xW@v0PLm3@example.com/labels refused",
        "AccountName=data;AccountKey=Zq81xWv0/PLm3==;EndpointSuffix=example",
        "401 for headers {'Authorization': 'Basic Zq81xWv0PLm3'}",
        "sent Authorization: Basic Zq81xWv0PLm3",
        "sent x-api-key: Zq81xWv0PLm3",
        "DB_PASS=Zq81xWv0PLm3",
        "invalid: hf_Zq81xWv0PLm3abcdefghijk",
    ],
)
def test_secret_in_an_error_is_hidden(message):
    shown = describe_error(OSError(message)).message
    assert "***" in shown and "Zq81" not in shown and "v0" not in shown


@pytest.mark.parametrize("name", ["DB_PASS", "GITHUB_PAT"])
def test_value_of_a_variable_is_hidden(name, monkeypatch):
    monkeypatch.setenv(name, f"Zq81-{name.lower()}")
    assert describe_error(OSError(f"refused Zq81-{name.lower()}")).message == "refused ***"


@pytest.mark.parametrize(
    "code",
    [
        "self.tokenizer = Tokenizer(eos_token='<|endoftext|>', pad_token='<padding>')",
        "self.db = connect(password=args.password)",
        "url = 'http://localhost:8000/users/me@example.com'",
        "self.name = 'hf_dataset_with_a_long_name'",
        "self.lowpass = Filter(bypass='sometimes')",
    ],
)
def test_code_without_a_secret_stays_as_typed(code):
    assert secrets.redact(code) == code


def test_shell_code_that_ends_with_a_script_is_not_shown():
    assert str(Command("sh", "-c", "PIN=1234 python train.py")) == "sh ..."
