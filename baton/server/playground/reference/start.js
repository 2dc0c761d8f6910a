// Without `validatorUrl: null`, Swagger UI would show a badge from its makers' site.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#reference", deepLinking: true, validatorUrl: null });
