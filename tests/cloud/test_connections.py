import time
from types import SimpleNamespace

import pytest
from azure.core.credentials import AccessToken

from shared.cloud.connections import (
    credential,
    has_connection,
    hub_connection,
    storage_connection,
)
from shared.settings import SettingError

HOST = "ns.servicebus.windows.net"
HUB = f"Endpoint=sb://{HOST}/;SharedAccessKeyName=k;SharedAccessKey=s3cret="


def test_a_connection_string_wins_over_an_identity():
    found = hub_connection({"C": f"{HUB};EntityPath=iot;", "C__fullyQualifiedNamespace": "x"}, "C")
    assert (found.namespace, found.entity_path, found.credential) == (HOST, "iot", None)
    assert "s3cret" not in repr(found)


def test_the_sdk_reads_a_string_that_only_the_host_would_have_taken():
    from azure.eventhub._client_base import _parse_conn_str

    text = " endpoint=sb://localhost ; SharedAccessKeyName=k;;SharedAccessKey=s3cret=;"
    found = hub_connection({"C": text + "UseDevelopmentEmulator=True;\n"}, "C")
    host, _, key, *_, is_emulator = _parse_conn_str(found.connection_string)
    assert (host, key, is_emulator) == ("localhost", "s3cret=", True)


@pytest.mark.parametrize("name", ["C__fullyQualifiedNamespace", "C:FULLYQUALIFIEDNAMESPACE"])
def test_identity_settings_are_found_as_the_host_finds_them(name):
    assert has_connection({name: HOST}, "C")
    assert hub_connection({name: f"sb://{HOST}/"}, "C").namespace == HOST


def test_an_empty_setting_is_no_connection():
    assert not has_connection({"C": " ", "C__clientId": "1", "CX": HUB}, "C")


@pytest.mark.parametrize(
    ("environ", "account"),
    [
        ({"S": "UseDevelopmentStorage=True;"}, "devstoreaccount1"),
        ({"S": "AccountName=acct;AccountKey=s3cret"}, "acct"),
        ({"S": "BlobEndpoint=https://acct.blob.x.test;SharedAccessSignature=sig=s3cret"}, "acct"),
        ({"S__accountName": "acct"}, "acct"),
        ({"S__accountName": "other", "S__blobServiceUri": "https://acct.blob.x.test/"}, "acct"),
    ],
)
def test_each_kind_of_storage_connection_names_its_account(environ, account):
    found = storage_connection(environ, "S")
    assert found.account == account
    assert "s3cret" not in repr(found)


@pytest.mark.parametrize(
    ("read", "environ", "message"),
    [
        (hub_connection, {}, "C__fullyQualifiedNamespace"),
        (hub_connection, {"C": "AccountName=a;AccountKey=s3cret"}, "not an Event Hubs"),
        (hub_connection, {"C__fullyQualifiedNamespace": HUB}, "must be a host name"),
        (hub_connection, {"C": "@Microsoft.KeyVault(SecretUri=x)"}, "Key Vault"),
        (storage_connection, {}, "C__accountName"),
        (storage_connection, {"C": HUB}, "not a storage"),
        (storage_connection, {"C__accountName": "a.b/s3cret"}, "letters and digits"),
        (storage_connection, {"C__blobServiceUri": "http://x.test/?s3cret"}, "https://"),
        (credential, {"C__credential": "s3cret"}, "managedidentity"),
        (credential, {"C__clientSecret": "s3cret"}, "C__tenantId"),
    ],
)
def test_a_wrong_connection_is_named_and_not_quoted(read, environ, message):
    with pytest.raises(SettingError, match=message) as raised:
        read(environ, "C")
    assert "s3cret" not in str(raised.value)


def test_each_identity_gets_its_kind_of_credential(monkeypatch):
    for kind in ("ManagedIdentity", "ClientSecret"):
        fake = lambda *given, kind=kind, **named: (kind, *given, *named.values())  # noqa: E731
        monkeypatch.setattr(f"azure.identity.{kind}Credential", fake)
    managed = {"C__credential": "ManagedIdentity", "C__clientId": "id-1"}
    principal = {"C__tenantId": "t", "C__clientId": "id-2", "C__clientSecret": "s"}
    assert credential(managed, "C") == ("ManagedIdentity", "id-1", None)
    assert credential(principal, "C") == ("ClientSecret", "t", "id-2", "s")


def test_a_developer_s_token_is_kept_for_its_scope_until_it_is_about_to_expire(monkeypatch):
    asked, lifetimes = [], [200, 3_600, 3_600]

    def sign_in(managed_identity_client_id):
        def get_token(scope):
            asked.append((managed_identity_client_id, scope))
            return AccessToken(f"{scope} {len(asked)}", int(time.time()) + lifetimes.pop(0))

        return SimpleNamespace(get_token=get_token)

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", sign_in)
    scopes = "hubs", "hubs", "hubs", "blobs", "hubs"
    tokens = [credential({"C__clientId": "id-3"}, "C").get_token(s).token for s in scopes]
    assert tokens == ["hubs 1", "hubs 2", "hubs 2", "blobs 3", "hubs 2"]
    assert asked[0] == ("id-3", "hubs")
