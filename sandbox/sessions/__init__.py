"""Working copies that an agent runs commands in, and the diff that it leaves."""
