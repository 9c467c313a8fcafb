import json
from collections.abc import Mapping
from contextlib import suppress

from outlast.aws.clients import Clients


class UnreadableSecret(Exception):
    pass


def read_secret(clients: Clients, id: str) -> str:
    try:
        return clients.secrets.get_secret_value(SecretId=id)["SecretString"].strip()
    except clients.secrets.exceptions.ClientError as error:
        raise UnreadableSecret(f"Cannot read the secret {id}: {error}") from None


def read_variables(clients: Clients, ids: Mapping[str, str]) -> dict[str, str]:
    """Each variable is its secret's text or, in a secret of keys and values, the value under its own name."""
    variables = {}
    for name, id in ids.items():
        variables[name] = read_secret(clients, id)
        with suppress(ValueError, LookupError, TypeError):
            variables[name] = str(json.loads(variables[name])[name])
    return variables
