"""Bedrock and Vertex, signed in with made-up credentials, on loopback."""

import json
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from models.wires import ROUTES, answer_on_any_api, by_name, complete
from promptvet.config.settings import Model
from promptvet.errors import EvaluationError
from promptvet.models.obstacles import obstacles
from support import Raw

BEDROCK = ROUTES["bedrock"].name


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path, server):
    server.script = answer_on_any_api
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    for variable in ("AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_BEARER_TOKEN_BEDROCK", "VERTEXAI_PROJECT"):
        monkeypatch.delenv(variable, raising=False)


def test_bedrock_signs_its_request_for_the_region(server, monkeypatch):
    complete(by_name(BEDROCK, server, monkeypatch))
    assert server.requests[0].path == "/v1/model/us.anthropic.claude-sonnet-4-6/converse"
    assert server.keys[0].startswith("AWS4-HMAC-SHA256 Credential=made-up/")
    assert "/us-east-1/bedrock/" in server.keys[0]


def test_bedrock_without_a_region_says_how_to_set_one(server, monkeypatch):
    model = Model(**by_name(BEDROCK, server, monkeypatch))
    monkeypatch.delenv("AWS_REGION")
    assert [obstacle.kind for obstacle in obstacles(model, {}, print)] == ["error.no_region"]


def test_bedrock_without_its_extra_says_how_to_install_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    (obstacle,) = obstacles(Model(**by_name(BEDROCK, server, monkeypatch)), {}, print)
    assert (obstacle.kind, obstacle.arguments) == ("model.needs_extra", {"extra": "bedrock"})


def test_credentials_that_bedrock_refuses_stop_the_run_and_are_not_quoted(server, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "opensesame")
    server.script = lambda request: Raw(403, {"message": f"Expired: {request.headers['x-amz-security-token']}"})
    with pytest.raises(EvaluationError, match=r"Expired: \[header\]"):
        complete(by_name(BEDROCK, server, monkeypatch))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("claude-opus-5", "anthropic/models/claude-opus-5:rawPredict"),
        ("gemini-3-pro", "google/models/gemini-3-pro:generateContent"),
    ],
)
def test_vertex_signs_in_with_a_service_account(server, monkeypatch, tmp_path, name, path):
    from google.oauth2 import _client

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    account = {"type": "service_account", "project_id": "shop", "client_email": "bot@example.invalid"}
    account |= {"private_key": pem.decode(), "token_uri": f"{server.url}/token"}
    (tmp_path / "GOOGLE_APPLICATION_CREDENTIALS").write_text(json.dumps(account))
    monkeypatch.setattr(_client, "jwt_grant", lambda *arguments, **options: ("granted", None, {}))
    monkeypatch.setenv("VERTEX_AI_API_BASE", server.url)
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west4")
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
    assert complete({"name": f"vertex_ai/{name}"}).output == "hi"
    assert server.requests[0].path == f"/v1/projects/shop/locations/europe-west4/publishers/{path}"
    assert server.keys == ["Bearer granted"]


def test_vertex_looks_for_credentials_only_at_the_first_call(server, monkeypatch):
    """The file that GOOGLE_APPLICATION_CREDENTIALS names is missing, so Google's library looks no further."""
    monkeypatch.setenv("VERTEX_AI_API_BASE", server.url)
    model = {"name": "vertex_ai/gemini-3-pro"}
    assert not list(obstacles(Model(**model), {"temperature": 0}, print))
    with pytest.raises(EvaluationError, match="application-default login"):
        complete(model)
