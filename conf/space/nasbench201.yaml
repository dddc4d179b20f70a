name: nasbench201
