# The words of generated documents, and the keys by which episodes ask for their fields.

# In `details`, a kind's documents have the first three, and each issuer picks among the rest.
# `shapes` are drawn alike, so a repeated one is more common.
kinds:
  receipt:
    share: 12
    titles: [Receipt, Sales Receipt, Cash Sale, Tax Invoice, Official Receipt, Bill, Guest Check]
    details: [date, time, number, clerk, counter, member, expiry]
    items: [1, 5]
    shapes: [slip, slip, slip, page]
  invoice:
    share: 4
    titles: [Invoice, Tax Invoice, Cash Bill, Statement, Credit Note, Quotation, Delivery Order]
    details: [date, number, customer, due_date, order, clerk, time]
    items: [1, 5]
    shapes: [slip, slip, page, card]
  ticket:
    share: 2
    titles: [Ticket, Admit One, Travel Pass, Parking Ticket, Boarding Card, Entry Permit]
    details: [date, time, number, destination, seat, customer, expiry]
    items: [1, 1]
    shapes: [slip, card]
  label:
    share: 1
    titles: [Parcel, Express Delivery, Shipping Label, Consignment Note, Fragile]
    details: [number, customer, date, destination, weight, order]
    shapes: [slip, card]
  form:
    share: 1
    titles: [Application Form, Booking Form, Claim Form, Registration, Service Request]
    details: [customer, date, number, member, clerk, due_date, destination, time]
    shapes: [slip, page, card]

# `captions` are printed before a value. Training asks by `keys`, and only other splits by
# `held_out`. `weight` is how often a field is wanted, if not 1.
fields:
  name:
    weight: 6
    keys: [company, name, merchant, store, shop, seller, issuer, business name, firma, empresa, magasin]
    held_out: [vendor, supplier, trader, negozio, bedrijf]
  address:
    weight: 6
    keys: [address, location, addr, store address, street address, where, adresse, direccion, anschrift]
    held_out: [premises, postal address, whereabouts, indirizzo, adres]
  date:
    weight: 6
    captions: [Date, Date, Issued, Doc Date, Date of Issue, Dated, Printed]
    keys: [date, day, issued, issue date, purchase date, when, datum, fecha]
    held_out: [dated, issued on, calendar day, giorno, dag]
  total:
    weight: 6
    captions: [Total, Total, Total, Grand Total, Total Amount, Net Total, Amount Due, Total Payable,
      Total Incl. Tax, Final Total, Total Due, To Pay]
    keys: [total, amount, sum, grand total, total amount, amount due, price, cost, summe, importe, montant]
    held_out: [payable, final amount, bill, totale, bedrag]
  phone:
    captions: [Tel, Phone, Tel No., Ph, Call]
    keys: [phone, tel, telephone, phone number, telefon, telefono]
    held_out: [contact number, hotline, telefoon]
  tax_number:
    captions: [Tax ID, VAT No., GST No., Tax Reg. No., TIN]
    keys: [tax id, vat number, tax number, tax reg, steuernummer, nif]
    held_out: [fiscal code, taxpayer, partita iva]
  time:
    weight: 2
    captions: [Time, Time, At]
    keys: [time, hour, clock, time of day, uhrzeit, hora, heure]
    held_out: [moment, timestamp, orario, tijd]
  number:
    weight: 2
    captions: [No., Doc No., Ref, Serial No., Number, Trans, Slip No.]
    keys: [number, id, reference, document number, ref, nummer, numero]
    held_out: [serial, identifier, codice, kenmerk]
  clerk:
    captions: [Cashier, Served by, Staff, Operator, Clerk]
    keys: [cashier, clerk, staff, served by, kassierer, cajero]
    held_out: [employee, attendant, cassiere]
  customer:
    captions: [Customer, Bill to, Name, For, Client]
    keys: [customer, client, buyer, recipient, kunde, cliente]
    held_out: [purchaser, addressee, klant]
  counter:
    captions: [Counter, Till, Table, Terminal, POS]
    keys: [counter, till, terminal, kasse, caja]
    held_out: [register, station, cassa]
  member:
    captions: [Member, Account, Card No., Member ID]
    keys: [member, account, member id, konto, cuenta]
    held_out: [membership, loyalty number, conto]
  order:
    captions: [Order, Order No., P.O., Your Order]
    keys: [order, order number, po, auftrag, pedido]
    held_out: [purchase order, booking, ordine]
  due_date:
    captions: [Due, Due Date, Pay by, Reply by]
    keys: [due, due date, deadline, frist, vencimiento]
    held_out: [last day, settle by, scadenza]
  expiry:
    captions: [Valid until, Expires, Return by, Offer ends]
    keys: [expiry, valid until, expires, ablauf, caducidad]
    held_out: [good through, end date, geldig tot]
  destination:
    captions: [To, Destination, City, Bound for]
    keys: [destination, to, city, ziel, destino]
    held_out: [going to, town, bestemming]
  seat:
    captions: [Seat, Place, Bay]
    keys: [seat, place, seat number, platz, asiento]
    held_out: [spot, posto, stoel]
  weight:
    captions: [Weight, Wt, Gross]
    keys: [weight, kg, gewicht, peso, poids]
    held_out: [mass, heaviness, vikt]
  subtotal:
    captions: [Subtotal, Sub Total, Total Excl. Tax, Gross, Total before Tax, Goods]
    keys: [subtotal, net, before tax, zwischensumme, sous total]
    held_out: [pretax, goods value, imponibile]
  discount:
    captions: [Discount, Total Discount, Savings, Less]
    keys: [discount, savings, rabatt, descuento]
    held_out: [reduction, sconto, korting]
  tax:
    captions: [Tax, VAT, GST, Sales Tax, Total Tax]
    keys: [tax, vat, tax amount, steuer, impuesto]
    held_out: [levy, duty, imposta, btw]
  paid:
    captions: [Cash, Cash, Paid, Tendered, Cash Received, Payment]
    keys: [paid, cash, tendered, payment, gegeben, pagado]
    held_out: [received, handed over, contanti]
  change:
    captions: [Change, Change, Change Due, Balance]
    keys: [change, change due, cash back, wechselgeld, cambio]
    held_out: [returned, resto, wisselgeld]

dates: ["{d:02}/{m:02}/{y}", "{d:02}/{m:02}/{y}", "{d:02}/{m:02}/{y}", "{d:02}-{m:02}-{y}",
  "{d:02}/{m:02}/{yy:02}", "{d:02}-{m:02}-{yy:02}", "{d:02}.{m:02}.{y}", "{d:02}.{m:02}.{yy:02}",
  "{m:02}/{d:02}/{y}", "{d}/{m}/{y}", "{y}-{m:02}-{d:02}", "{y}/{m:02}/{d:02}", "{d:02} {month} {y}",
  "{d:02}-{month}-{y}", "{d} {month} {yy:02}", "{month} {d}, {y}"]
times: ["{h:02}:{m:02}", "{h:02}:{m:02}:{s:02}", "{h12}:{m:02} {half}", "{h12}:{m:02}:{s:02} {half}"]

# In a pattern, # is a digit, @ a capital letter, and {word} an invented word. Any other name in
# braces is one of these lists.
patterns:
  name: ["{word} {trade}", "{word} {trade} {company}", "{word} {word} {trade} {company}",
    "{common} {common} {trade}", "{common} {word} {company}", "{word} {trade} & {trade}",
    "{word} & {word} {company}", "@@@ {trade} {company}", "{trade} {word} {word}",
    "{common} {trade} ({word}) {company}", "{word} {common} {trade} {company}", "@.@. {word} {trade}",
    "The {common} {trade}", "{word} {word} {company}"]
  street: ["{house} {word} {road}", "{house} {way} {word}", "{house} {way} {word} {word}",
    "{house} {common} {road}", "{house} {way} {word} #/##", "{house} {way} {common} #",
    "{way} {word} ##", "{house} {word} {common} {road}"]
  house: ["##,", "#,", "###", "No. ##,", "No.# & #,", "Lot ####,", "Unit @-##,", "##@,", "##-#,",
    "Shop @#, Level #,", "No ##, Ground Floor,"]
  district: ["{word} {area}", "{area} {word}", "{area} {word} {word}", "{common} {area}", "{area} ##"]
  town: ["##### {word}", "##### {word} {word}", "##### {word}, {word}", "{word} ####",
    "##### {word} {word}, {word}.", "{word}, @@ #####", "{word} @@# #@@", "#####, {word}, {word}"]
  phone: ["0#-#### ####", "0##-### ####", "(###) ###-####", "+## # #### ####", "0#########"]
  tax_number: ["############", "@@#########", "###-###-###", "##.###.###"]
  registration: ["(######-@)", "(#######-@)", "Co. No. #######", "Reg: @@#######"]
  number: ["######", "########", "@@#####", "@@-######", "@#/####/###", "###-#####", "@@@##-####"]
  clerk: ["{word}", "{word} @.", "{word} {word}"]
  customer: ["{word} {word}", "@. {word}", "{word} {trade}"]
  counter: ["##", "@#", "00#"]
  member: ["########", "@-#####", "#### ####"]
  order: ["#####", "@@####", "##-####"]
  destination: ["{word}", "{word} {word}", "Port {word}"]
  seat: ["##@", "@-##", "@#"]
  weight: ["#.## kg", "1#.# kg", "### g"]
  item: ["{goods}", "{common} {goods}", "{word} {goods}", "{goods} ###g", "@@ {goods} ##"]
  scribble: ["#######", "{word}", "paid", "@###", "{word} {word}", "##/#"]
  footer: [Thank you!, Please come again, Keep this for your records, Goods sold are final,
    "www.{word}.example", "Follow us: {word}##", Returns within 1# days, Customer copy,
    "Points earned: ###", "Auth code ######", Have a nice day, "Questions? {phone}"]
  month: [Jan, Feb, Mar, Apr, May, Jun, Jul, Aug, Sep, Oct, Nov, Dec]
  currency: ["$", "$", "$ ", "EUR ", "USD ", "Rs ", "R", "kr ", "CHF ", "S$", "Rp", "AED "]
  company: [Ltd, Ltd., Inc., LLC, GmbH, Co., S.A., Pty Ltd, Pte Ltd, B.V., Co. Ltd, Group, PLC, S.r.l.,
    Pvt Ltd, Corp.]
  trade: [Trading, Market, Bakery, Hardware, Books, Cafe, Restaurant, Pharmacy, Stationery, Motors,
    Foods, Enterprise, Supplies, Electrical, Mart, Kitchen, Florist, Travel, Textiles, Grocer, Garage,
    Services, Stores, Gifts, Timber, Optics, Printing, Transport, Noodles, Fashion, Coffee, Retail]
  common: [Golden, Green, Royal, Sun, Star, Happy, City, Ocean, River, Lucky, Prime, Fresh, Grand, New,
    Silver, Blue, Maple, Cedar, Union, North, South, East, West, Garden, Harbour, Crown, Eagle, Lotus,
    Bright, Home, Metro, Corner, Valley, Spring, Pearl, Stone, Mill, Bridge, Orchard, Summit, Twin]
  road: [Street, Road, Avenue, Lane, Drive, St., Rd, Way, Boulevard]
  way: [Rue, Via, Calle, Rua, Avenida, Route, Ulica, Viale, Camino]
  area: [Park, Estate, Centre, Plaza, Industrial Zone, Heights, Sector, Quarter, Mall, Village, Block]
  goods: [Tea, Coffee, Rice, Bread, Milk, Soap, Tape, Paper, Pen, Bolt, Cable, Bulb, Juice, Soup, Cake,
    Glue, Paint, Brush, Towel, Oil, Eggs, Salt, Battery, Folder, Socks, Fare, Service, Water, Salad]

syllables:
  onsets: [b, ch, d, f, g, h, j, k, k, l, l, m, m, n, p, p, r, r, s, s, t, t, v, w, y, z, br, st, sh, tr]
  vowels: [a, a, a, e, e, i, i, o, o, u, u, ai, ia, ou, ee]
  codas: ["", "", "", "", "", n, n, r, l, s, m, ng, k, t, h]
