from outlast.aws.clients import Clients


class KmsMasterKey:
    """A wrapped key names the KMS key that wrapped it, so one from before a rotation opens too."""

    def __init__(self, clients: Clients, arn: str) -> None:
        self._clients = clients
        self.id = arn

    def wrap(self, owner: str, key: bytes) -> bytes:
        reply = self._clients.kms.encrypt(KeyId=self.id, Plaintext=key, EncryptionContext=_context(owner))
        return reply["CiphertextBlob"]

    def unwrap(self, owner: str, wrapped: bytes) -> bytes:
        return self._clients.kms.decrypt(CiphertextBlob=wrapped, EncryptionContext=_context(owner))["Plaintext"]

    def rewrap(self, owner: str, wrapped: bytes) -> bytes:
        return self._clients.kms.re_encrypt(
            CiphertextBlob=wrapped,
            SourceEncryptionContext=_context(owner),
            DestinationKeyId=self.id,
            DestinationEncryptionContext=_context(owner),
        )["CiphertextBlob"]


def _context(owner: str) -> dict[str, str]:
    return {"outlast:owner": owner}
