"""The certificates: confidence bounds that are computed from the samples alone."""

from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.intervals import Certificate, certify
from sa_rl.bounds.certificate.policy import (
    PolicyCertificate,
    ValueBounds,
    bound_start_value,
    certify_policy,
    compute_value_bounds,
)

__all__ = [
    "Assumptions",
    "Certificate",
    "PolicyCertificate",
    "ValueBounds",
    "bound_start_value",
    "certify",
    "certify_policy",
    "compute_value_bounds",
]
