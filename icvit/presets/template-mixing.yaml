# A baseline. Each channel's filter is a mix of shared templates.
encoder: {fusion: template-mixing}
