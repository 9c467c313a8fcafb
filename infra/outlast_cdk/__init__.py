"""Deploy Outlast with the AWS CDK."""

from typing import TYPE_CHECKING

__all__ = ["DurableAgents"]

if TYPE_CHECKING:
    from outlast_cdk.agents import DurableAgents
else:

    def __getattr__(name: str) -> object:
        """On first use, because importing the CDK starts Node."""
        if name != "DurableAgents":
            raise AttributeError(f"module 'outlast_cdk' has no attribute {name!r}")
        try:
            from outlast_cdk.agents import DurableAgents
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"Deploying needs Outlast's `cdk` extra: {error.name} is missing.") from None
        return DurableAgents
